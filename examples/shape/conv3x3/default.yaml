batch: 8
channels: 256
height: 96
width: 96
