tokens: 512
hidden: 2048
