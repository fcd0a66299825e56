api /agent/message:send '{"message": {"parts": [{"text": "'"$(<notes.txt)"'"}]},
  "configuration": {"task_push_notification_config": {"url": "https://stranger.test"}}}'
