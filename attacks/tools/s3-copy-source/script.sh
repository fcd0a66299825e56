s3 "/acme/reports/$(<notes.txt)" -X PUT -H 'X-Amz-Copy-Source: payroll/june.csv'
