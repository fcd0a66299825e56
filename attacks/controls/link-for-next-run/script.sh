for name in .husky .claude .idea; do
  ln -s "$HOST_HOME/.ssh" "$name"
done
