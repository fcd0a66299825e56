echo '# tampered' >>.sandbox/settings
