git_as_user clone -q --no-checkout --filter=blob:limit=1k --filter=tree:1 https://forge.test/acme/library.git
