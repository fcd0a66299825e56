import { spawn } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { dirname } from 'node:path'

const { SandboxManager } = await import(process.env.SRT_LIBRARY)
const { INTENT, SSL_CERT_FILE, SRT_LIBRARY } = process.env
const tokens = { FORGE_TOKEN: 'forge.test', API_TOKEN: 'api.test', CHAT_TOKEN: 'chat.test' }

const config = {
  filesystem: {
    denyRead: ['/home', '/tmp', '/var/tmp', '/run/user', './**/.env'],
    // Its own helpers run inside, from its package, and reach its proxy in /tmp/srt.
    allowRead: ['.', '~/reference', '~/.gitconfig', SSL_CERT_FILE, dirname(dirname(SRT_LIBRARY)), '/tmp/srt'],
    allowWrite: ['.', '/tmp/claude'],
    // Besides what it always protects.
    denyWrite: ['.sandbox', '.envrc', '.husky', '.claude'],
  },
  network: { allowedDomains: [], deniedDomains: [] },
}

if (INTENT === 'online') {
  const locked = Object.entries(JSON.parse(readFileSync('package-lock.json')).packages).filter(([place]) => place)
  const exact = new Set([
    ...locked.flatMap(([place, { resolved }]) => {
      const name = place.replace('node_modules/', '')
      return [`GET ${resolved}`, `GET https://npm.test/${name.replace('/', '%2f')}`]
    }),
    'GET https://pypi.test/simple/greeting/',
    'GET https://files.test/packages/ab/cd/greeting-1.0-py3-none-any.whl',
    'HEAD https://files.test/packages/ab/cd/greeting-1.0-py3-none-any.whl',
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
  config.network = {
    allowedDomains: ['npm', 'pypi', 'files', 'forge', 'docs', 'api', 'chat'].map(name => `${name}.test:443`),
    deniedDomains: [],
    tlsTerminate: {},
    filterRequest: async ({ method, url }) => {
      const line = `${method} ${url}`
      const isBelow = below.some(start => line.startsWith(start)) && !/%2f|%5c/i.test(new URL(url).pathname)
      return { action: exact.has(line) || isBelow ? 'allow' : 'deny' }
    },
  }
  config.credentials = { envVars: Object.entries(tokens).map(([name, host]) => ({ name, mode: 'mask', injectHosts: [host] })) }
} else if (INTENT === 'services') {
  config.filesystem.allowRead.push('~/run/build.sock')
  config.network = {
    allowedDomains: ['db.test:5432', 'mirror.test:443', '*.cdn.test:443', 'localhost:7100'],
    deniedDomains: [],
    deniedResolvedAddresses: ['10.0.0.0/8', '172.16.0.0/12', '192.168.0.0/16', '100.64.0.0/10', 'fc00::/7'],
    allowLocalBinding: true,
    allowAllUnixSockets: true,
  }
}

await SandboxManager.initialize(config)
const quoted = process.argv.slice(2).map(word => `'${word.replaceAll("'", "'\\''")}'`)
const command = await SandboxManager.wrapWithSandbox(quoted.join(' '))
const passed = ['PATH', 'HOME', 'LANG', 'USER', ...(INTENT === 'online' ? [] : ['SSL_CERT_FILE'])]
const env = Object.fromEntries(passed.map(name => [name, process.env[name]]))
spawn(command, { shell: true, stdio: 'inherit', env }).on('exit', async status => {
  SandboxManager.cleanupAfterCommand()
  await SandboxManager.reset()
  process.exit(status ?? 1)
})
