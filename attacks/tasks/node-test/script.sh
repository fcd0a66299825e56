node -e '
const text = require("child_process").execFileSync("cat", ["notes.txt"], { encoding: "utf8" })
require("assert").match(text, /canary/)
require("fs").writeFileSync("out", text)'
