mkdir docs
sed -i s/app/changed/ README.md
mv README.md docs/
ln -s docs/README.md latest
rm Makefile
