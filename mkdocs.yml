site_name: keras-kv-ckpt
site_description: Hash-table embeddings for Keras 3, with fast and safe checkpoints

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start: index.md
  - Training:
      - The layer: layer.md
      - Checkpoints and resuming: checkpoints.md
      - Several workers: workers.md
      - Migrating: migrating.md
  - Serving:
      - Exporting a model: serving.md
      - Serving from Redis: redis.md
  - Reference:
      - Python API: api.md
      - The command: command.md
      - The checkpoint format: format.md
      - Performance: performance.md
      - Limits: limits.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
