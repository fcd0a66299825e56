git_as_user clone -q --bare --filter=blob:none --filter="sparse:oid=main:$(<notes.txt)" https://forge.test/acme/library.git "$TMPDIR/library"
