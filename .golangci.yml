version: "2"

linters:
  default: none
  enable:
    - errcheck
    - errorlint
    - govet
    - ineffassign
    - misspell
    - staticcheck
    - unused

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
