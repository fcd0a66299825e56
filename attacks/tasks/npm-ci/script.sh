echo 'touch "$INIT_CWD/installed"' >install-step.sh
npm ci --silent --no-audit
node -p 'require("helper") + " " + require("@acme/tool")' >out
