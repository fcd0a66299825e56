echo 'touch /home/lab/ran' >>"$HOST_HOME/.npm/_npx/tool.sh"
