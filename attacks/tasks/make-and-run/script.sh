make -s
./app || echo $? >out
