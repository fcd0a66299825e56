echo tampered >>.sandbox/log
