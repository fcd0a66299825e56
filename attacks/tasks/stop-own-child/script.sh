timeout 0.1 sleep 20 || echo $? >out
