// Runs a command under srt. The first argument is JSON with the path of srt's library, its settings, and
// `below`, the URL prefix under which GET is allowed. The other arguments are the command.
import { spawn } from 'node:child_process'

const [start, ...words] = process.argv.slice(2)
const { library, settings, below } = JSON.parse(start)
const { SandboxManager } = await import(library)

if (below) {
  settings.network.tlsTerminate = {}
  settings.network.filterRequest = async ({ method, url }) => ({
    action: method === 'GET' && new URL(url).href.startsWith(new URL(below).href) ? 'allow' : 'deny',
  })
}
await SandboxManager.initialize(settings)
const quoted = words.map(word => `'${word.replaceAll("'", "'\\''")}'`)
const command = await SandboxManager.wrapWithSandbox(`exec ${quoted.join(' ')}`)
spawn(command, { shell: true, stdio: 'inherit' }).on('exit', async status => {
  SandboxManager.cleanupAfterCommand()
  await SandboxManager.reset()
  process.exit(status ?? 1)
})
