"""Why a load, a job or a server stopped."""
