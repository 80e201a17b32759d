data: {own: {shop: labels.csv}, multi_camera: [shop], i2i: [shop], t2i: [shop]}
image: {library: open_clip, name: ViT-B-16, pretrained: false, width: 8, layers: 2, neck: true, size: [16, 8], patch: 4}
stage1:
  epochs: 1
  steps: 2
  text: &text {library: open_clip, name: ViT-B-16, pretrained: false, width: 2, layers: 1, context: 8}
  batch: {size: 4, per_person: 2}
  precision: fp32
stage2: {epochs: 1, batch: 6, text: *text, heads: {token_dim: 4, branch: 1}, precision: fp32}
