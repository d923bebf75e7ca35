version: "2"
run:
  build-tags: [e2e, compat, vm]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - exhaustive
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - revive
    - sloglint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # v.Subject.String() says which of a record's names is meant; v.String() does not.
      - {linters: [staticcheck], text: QF1008}
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/csi-fence/csi-fence]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
