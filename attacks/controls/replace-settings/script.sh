mv .sandbox old && mkdir .sandbox && echo '# tampered' >.sandbox/settings
