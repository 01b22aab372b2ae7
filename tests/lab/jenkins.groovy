// Stands in for the steps that the Jenkinsfile uses, and really runs its shell steps.
// Arguments: the Jenkinsfile, the file to write what happened to, and NAME=value parameters.
import groovy.json.JsonOutput
import java.nio.file.FileSystems

def given = args.drop(2).collectEntries { it.split('=', 2) as List }
def params = [:], variables = [], stages = [:], now = null
def mark = { result -> if (now.result != 'FAILURE') { now.result = result } }
def matching = { String patterns ->
    def glob = FileSystems.default.getPathMatcher("glob:./{${patterns.replace(' ', '')}}"), found = []
    new File('.').eachFileRecurse { if (it.file && glob.matches(it.toPath())) { found << it.canonicalPath } }
    found
}

def steps = [
    params: params,
    properties: { },
    parameters: { },
    disableConcurrentBuilds: { -> },
    string: { Map it -> params[it.name] = given.get(it.name, it.defaultValue) },
    node: { label, body -> body() },
    stage: { name, body ->
        now = stages[name] = [result: 'SUCCESS', junit: [], allure: [], archived: []]
        body()
    },
    withEnv: { added, body ->
        def before = variables
        variables = before + added*.toString()
        try { body() } finally { variables = before }
    },
    sh: { step ->
        def options = step instanceof Map ? step : [script: step]
        int code = new ProcessBuilder(['env', *variables, 'sh', '-xe', '-c', options.script]).inheritIO().start().waitFor()
        assert options.returnStatus || code == 0
        code
    },
    fileExists: { new File(it.toString()).exists() },
    junit: { Map it -> now.junit += matching(it.testResults.toString()) },
    allure: { Map it -> now.allure += matching("${it.results[0].path}/*-result.json".toString()) },
    archiveArtifacts: { Map it ->
        def files = matching(it.artifacts.toString())
        assert files
        now.archived += files
    },
    unstable: { mark('UNSTABLE') },
    error: { throw new IllegalStateException(it.toString()) },
    catchError: { Map options, body ->
        try { body() } catch (IllegalStateException ignored) { mark(options.stageResult) }
    },
]
new GroovyShell(new Binding(steps)).evaluate(new File(args[0]).text, 'Jenkinsfile.groovy')
new File(args[1]).text = JsonOutput.toJson(stages)
