members: 1
updates: 600
