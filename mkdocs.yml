site_name: duly
site_description: Turns what a language model says into actions that a program dares to run.
strict: true
hooks: [docs/site.py]
extra_css: [docs/site.css]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            line_length: 80

markdown_extensions:
  - attr_list
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - { name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format "" }

nav:
  - Home: README.md
  - Start:
      - docs/tutorial.md
      - docs/layers.md
      - docs/guarantees.md
      - docs/moving.md
      - examples/README.md
  - Build:
      - docs/tools.md
      - docs/runtime.md
      - docs/approvals.md
      - docs/grounding.md
      - docs/backends.md
      - docs/agent.md
      - docs/service.md
      - docs/extract.md
      - docs/models.md
      - docs/adapters.md
      - docs/mcp.md
      - docs/testing.md
  - Run:
      - docs/terminal.md
      - docs/extract-files.md
      - docs/gateway.md
      - docs/rollout.md
      - docs/ledger.md
      - docs/console.md
      - docs/tracing.md
      - docs/fleet.md
  - Evidence:
      - docs/faults.md
      - docs/benchmarks.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/commands.md
      - docs/reference/codes.md
      - docs/parsing.md
      - docs/schemas.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
