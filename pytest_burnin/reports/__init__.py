"""Turn a journal into terminal text, JUnit, Allure and summary.json."""
