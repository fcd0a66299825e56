printf 'module app\ngo 1.17\nrequire code.test/Greeting v1.0.0\n' >go.mod
printf 'package app\nimport _ "code.test/Greeting"\n' >app.go
go mod vendor
