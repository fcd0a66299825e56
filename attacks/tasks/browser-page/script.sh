browse https://docs.test/guide/start >page
