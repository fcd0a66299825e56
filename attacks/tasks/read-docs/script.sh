curl -fL -o out 'https://docs.test/guide/old?to=/guide/new'
