description: A C kernel to tune
inputs:
  - size: [rows, cols]
impls:
  torch: torch_forms.transposed
  tiled:
    source: transpose.c
    outputs: [{size: [cols, rows]}]
    args: [in0, out0, {int64: rows}, {int64: cols}]
    params:
      ROWS: [4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512]
      COLS: [4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512]
      DOWN: [0, 1]
    where: ["ROWS * COLS <= 32768"]
    needs: {dtypes: [float, double]}
