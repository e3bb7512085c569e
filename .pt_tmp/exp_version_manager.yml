classification: 2
