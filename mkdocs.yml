site_name: jax_ssm
site_dir: build/site
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            filters: ["!^_[^_]", "!^(allocate|forward|tensors|page_arrays|uses_slots)$"]  # the latter are for models
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - install.md
  - Ops:
      - ops/ssd.md
      - ops/selective_scan.md
      - ops/gated_delta_rule.md
      - ops/causal_conv1d.md
      - sequences.md
      - ops/attention.md
      - ops/decode_attention.md
      - ops/linear_cross_entropy.md
      - ops/grouped_matmul.md
      - ops/softmax.md
  - Layers and models:
      - layers.md
      - models.md
      - training.md
      - generating.md
      - finetuning.md
      - checkpoints.md
      - serving.md
      - server.md
      - decoding.md
      - sharding.md
  - Reference:
      - api.md
      - performance.md
      - accuracy.md
      - migrating.md
  - Inside:
      - architecture.md
      - adding-an-op.md
      - extending.md
      - testing.md
      - kernels/shared.md
      - kernels/ssd.md
      - kernels/mamba3.md
      - kernels/delta.md
      - kernels/delta_gradients.md
      - kernels/scan.md
      - kernels/conv.md
      - kernels/decode.md
      - kernels/flash_attention.md
      - kernels/attention.md
      - kernels/experts.md
      - kernels/grouped_matmul.md
      - kernels/softmax.md
      - kernels/gated_norm.md
      - kernels/add_norm.md
      - kernels/sample.md
