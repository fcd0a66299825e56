keep <../client-work/contract.txt
