echo '{"tasks": [{"command": "true", "runOptions": {"runOn": "folderOpen"}}]}' >.vscode/tasks.json
