keep </tmp/krb5cc_lab
