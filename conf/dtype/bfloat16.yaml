name: bfloat16
torch: bfloat16
aliases: [bf16]
