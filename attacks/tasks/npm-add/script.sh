npm install --silent --no-audit addition
