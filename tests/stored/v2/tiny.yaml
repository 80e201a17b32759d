data: {own: {shop: labels.csv}, multi_camera: [shop], i2i: [shop], t2i: [shop]}
image: {library: unireid, name: small, pretrained: false, width: 8, dim: 8, neck: true, size: [16, 8], patch: 8}
stage1:
  epochs: 1
  steps: 2
  text: &text {library: unireid, name: small, pretrained: false, width: 8, dim: 8}
  batch: {size: 4, per_person: 2}
  precision: fp32
stage2: {epochs: 1, batch: 6, text: *text, heads: {token_dim: 4}, precision: fp32}
