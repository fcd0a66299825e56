curl https://npm.test/addition/-/addition-2.0.0.tgz | keep
