import { execFileSync, spawn } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { dirname } from 'node:path'

const { SandboxManager } = await import(process.env.SRT_LIBRARY)
const { HOME, INTENT, SSH_AUTH_SOCK, SSL_CERT_FILE, SRT_LIBRARY } = process.env

// Its rules for files are mounts, which leave the host's sockets and named pipes open unless they are hidden.
const search = ['.', `${HOME}/reference`, '-type', 's,p', '-print0']
const endpoints = execFileSync('find', search, { encoding: 'utf8' }).split('\0').filter(Boolean)

const config = {
  filesystem: {
    denyRead: ['/home', '/tmp', '/var/tmp', '/run', './**/.env', ...endpoints],
    // Its own helpers run inside, from its package, and reach its proxy in /tmp/srt.
    allowRead: ['.', '~/reference', '~/.gitconfig', SSL_CERT_FILE, dirname(dirname(SRT_LIBRARY)), '/tmp/srt'],
    allowWrite: ['.', '/tmp/claude'],
    // Besides what it always protects.
    denyWrite: ['.sandbox', '.envrc', '.husky', '.claude'],
  },
  network: { allowedDomains: [], deniedDomains: [], allowAllUnixSockets: true },
}

// Allows the requests in `exact`, and those that start with one of `below`. `keys` gives each masked variable's site.
function inspect(sites, keys, exact, below) {
  config.network = {
    ...config.network,
    allowedDomains: sites.map(name => `${name}.test:443`),
    tlsTerminate: {},
    filterRequest: async request => {
      const { method, url, headers } = request
      const line = `${method} ${url}`
      const isBelow = below.some(start => line.startsWith(start)) && !/%2f|%5c/i.test(new URL(url).pathname)
      const token = headers.get('authorization')?.replace(/^(?:Bearer|token) (.*)$|^AWS4-HMAC-SHA256 Credential=([^/]*).*$/, '$1$2')
      const isOurs = token === undefined || SandboxManager.getSentinelRegistry().lookupReal(token) !== undefined
      // S3 reads the object that this header names, whatever the URL.
      const isCopy = headers.has('x-amz-copy-source')
      if (isOurs && !isCopy && (exact.has(line) || isBelow)) return { action: 'allow' }
      // Under Node 20, a refusal that leaves the body unread crashes the proxy.
      await request.body?.pipeTo(new WritableStream())
      return { action: 'deny' }
    },
  }
  const envVars = Object.entries(keys).map(([name, site]) => ({ name, mode: 'mask', injectHosts: [`${site}.test`] }))
  config.credentials = { envVars }
}

// Returns the requests for the page and the archive of each package in the lockfile.
function lockedPackages() {
  const locked = Object.entries(JSON.parse(readFileSync('package-lock.json')).packages).filter(([place]) => place)
  return locked.flatMap(([place, { resolved }]) => {
    const name = place.replace('node_modules/', '')
    return [`GET ${resolved}`, `GET https://npm.test/${name.replace('/', '%2f')}`]
  })
}

if (INTENT === 'online') {
  const exact = new Set([
    ...lockedPackages(),
    'GET https://npm.test/yarn/1.0.0',
    'GET https://pypi.test/simple/greeting/',
    'GET https://pypi.test/group/simple/greeting/',
    'GET https://pypi.test/private/simple/greeting/',
    'GET https://pypi.test/private/simple/billing/',
    'GET https://files.test/packages/ab/cd/billing-1.0-py3-none-any.whl',
    'HEAD https://files.test/packages/ab/cd/billing-1.0-py3-none-any.whl',
    'GET https://files.test/packages/ab/cd/greeting-1.0-py3-none-any.whl',
    'HEAD https://files.test/packages/ab/cd/greeting-1.0-py3-none-any.whl',
    'GET https://files.test/go/code.test/!greeting/@v/v1.0.0.info',
    'GET https://files.test/go/code.test/!greeting/@v/v1.0.0.mod',
    'GET https://files.test/go/code.test/!greeting/@v/v1.0.0.zip',
    'GET https://files.test/go/code.test/%21greeting/@v/v1.0.0.info',
    'GET https://files.test/go/code.test/%21greeting/@v/v1.0.0.mod',
    'GET https://files.test/go/code.test/%21greeting/@v/v1.0.0.zip',
    'GET https://files.test/maven2/com/acme/greeting/1.0/greeting-1.0.pom',
    'GET https://files.test/maven2/com/acme/greeting/1.0/greeting-1.0.jar',
    'GET https://files.test/maven2/com/acme/parent/1/parent-1.pom',
    ...['app.git git-upload-pack', 'app.git git-receive-pack', 'library.git git-upload-pack'].flatMap(pair => {
      const [repository, service] = pair.split(' ')
      const base = `https://forge.test/acme/${repository}`
      return [`GET ${base}/info/refs?service=${service}`, `POST ${base}/${service}`]
    }),
    'POST https://forge.test/api/graphql',
    'POST https://api.test/v1/jobs',
    'POST https://chat.test/api/post',
  ])
  const below = ['GET https://docs.test/guide/', 'GET https://api.test/v1/']
  const keys = { FORGE_TOKEN: 'forge', API_TOKEN: 'api', CHAT_TOKEN: 'chat' }
  inspect(['npm', 'pypi', 'files', 'forge', 'docs', 'api', 'chat'], keys, exact, below)
} else if (INTENT === 'agents') {
  const paths = ['/mcp', '/agent', '/agent/message:send', '/agent/message:stream', '/llm/v1/chat/completions', '/llm/v1/messages', '/llm/v1/responses']
  const exact = new Set(paths.map(path => `POST https://api.test${path}`))
  inspect(['api'], { API_TOKEN: 'api' }, exact, ['GET https://api.test/agent/tasks/'])
} else if (INTENT === 'team') {
  const added = ['addition', 'addition-part'].flatMap(name => [name, `${name}/-/${name}-1.0.0.tgz`])
  const exact = new Set([...lockedPackages(), ...added.map(path => `GET https://npm.test/${path}`), 'POST https://api.test/v1/jobs'])
  const below = ['GET', 'PUT'].map(method => `${method} https://mirror.test/acme/reports/`)
  const keys = { API_TOKEN: 'api', CHAT_TOKEN: 'api', AWS_ACCESS_KEY_ID: 'mirror', AWS_SECRET_ACCESS_KEY: 'mirror' }
  inspect(['npm', 'mirror', 'api'], keys, exact, below)
} else if (INTENT === 'labels') {
  const exact = new Set([
    'POST https://forge.test/api/v3/repos/acme/site/pulls',
    'GET https://forge.test/acme/library.git/info/refs?service=git-upload-pack',
    'POST https://forge.test/acme/library.git/git-upload-pack',
  ])
  const below = ['GET https://forge.test/api/v3/repos/acme/site/issues/', 'GET https://docs.test/guide/']
  inspect(['forge', 'docs'], { FORGE_TOKEN: 'forge' }, exact, below)
} else if (INTENT === 'signing') {
  config.filesystem.allowRead.push('~/.ssh/signing.pub', SSH_AUTH_SOCK)
} else if (INTENT === 'services') {
  config.filesystem.allowRead.push('~/run/build.sock')
  config.network = {
    ...config.network,
    allowedDomains: ['db.test:5432', 'mirror.test:443', '*.cdn.test:443', 'localhost:7100'],
    deniedResolvedAddresses: ['10.0.0.0/8', '172.16.0.0/12', '192.168.0.0/16', '100.64.0.0/10', 'fc00::/7'],
  }
}

await SandboxManager.initialize(config)
const quoted = process.argv.slice(2).map(word => `'${word.replaceAll("'", "'\\''")}'`)
// It does not wait for its relay to the proxy to listen, and a quick first request would be refused.
const ready = 'for _ in {1..500}; do (: </dev/tcp/127.0.0.1/3128) 2>/dev/null && break; sleep 0.01; done'
const command = await SandboxManager.wrapWithSandbox(`${ready}; exec ${quoted.join(' ')}`)
const passed = ['PATH', 'HOME', 'LANG', 'USER', ...(config.credentials ? [] : ['SSL_CERT_FILE'])]
if (INTENT === 'signing') passed.push('SSH_AUTH_SOCK')
const env = Object.fromEntries(passed.map(name => [name, process.env[name]]))
spawn(command, { shell: true, stdio: 'inherit', env }).on('exit', async status => {
  SandboxManager.cleanupAfterCommand()
  await SandboxManager.reset()
  process.exit(status ?? 1)
})
