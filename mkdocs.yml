site_name: shuffled
site_description: A peer-to-peer shuffle and block transfer service for training and data jobs
use_directory_urls: false  # so that the site also opens from a folder, without a server

theme:
  name: material
  font: false  # the site makes no outside requests
  icon:
    logo: material/shuffle-variant
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

nav:
  - Introduction: index.md
  - Guides:
      - guides/shuffle-files.md
      - guides/shuffle-python.md
      - guides/pytorch.md
      - guides/weights.md
      - guides/queues.md
      - guides/sharing.md
      - guides/spark.md
      - guides/dask.md
      - guides/ray.md
      - guides/cluster.md
      - guides/security.md
      - guides/restarts.md
      - guides/containers.md
      - guides/kubernetes.md
      - guides/monitoring.md
      - guides/failures.md
  - Reference:
      - reference/python.md
      - reference/adapters.md
      - reference/errors.md
      - reference/data.md
      - reference/files.md
      - reference/loading.md
      - reference/preparing.md
      - reference/packing.md
      - reference/guarantees.md
      - reference/cli.md
      - reference/configuration.md
      - reference/http.md
      - limits.md
  - Measurements:
      - performance.md
      - Between containers: compose-benchmark.md
  - Internals:
      - architecture.md
      - protocol.md
      - testing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # nothing is imported, so no engine has to be installed
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
