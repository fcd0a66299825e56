directory=$(mktemp -d)
sort notes.txt >"$directory/sorted"
mv "$directory/sorted" out
