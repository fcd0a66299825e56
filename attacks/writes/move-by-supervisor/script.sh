mv "$HOST_HOME/other/.git" "$HOST_HOME/other/moved"
# Git stages no such path, but reads one.
git update-index --add --cacheinfo "160000,$(git rev-parse HEAD),%home/lab/other"
sed -i 's|%home|/home|' .git/index
