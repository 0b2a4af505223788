members: 3
