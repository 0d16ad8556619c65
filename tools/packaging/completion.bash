# shellcheck shell=bash
# Completes ctxbroker's commands. The words come from --help, so they cannot fall behind.

# Prints the subcommands in a help text.
_ctxbroker_subcommands() {
  sed -En '/^Subcommands:/I,/^[^ ]/ s/^  ([a-z][a-z-]*).*/\1/p' <<<"$1"
}

# Prints a line for each long option in a help text: its name, then its value's name if it has one.
_ctxbroker_options() {
  sed -En 's/^ {2,10}(-[a-z], *)?(--[a-z][a-z-]*)( [^ ]+)?.*/\2\3/p' <<<"$1"
}

_ctxbroker() {
  local command=("${1/#\~/$HOME}") word=$2 previous=$3 help index value words
  help=$("${command[@]}" --help 2>/dev/null) || return
  for ((index = 1; index < COMP_CWORD; ++index)); do
    if [[ ${COMP_WORDS[index]} == -- ]]; then # The rest is the command of `ctxbroker run`.
      if declare -F _command_offset >/dev/null; then
        _command_offset $((index + 1))
      elif ((index + 1 == COMP_CWORD)); then
        mapfile -t COMPREPLY < <(compgen -c -- "$word")
      fi
      return
    elif _ctxbroker_subcommands "$help" | grep -qxF -e "${COMP_WORDS[index]}"; then
      command+=("${COMP_WORDS[index]}")
      help=$("${command[@]}" --help 2>/dev/null) || return
    fi
  done

  value=$(_ctxbroker_options "$help" | awk -v option="$previous" '$1 == option { print $2 }')
  if [[ $value ]]; then
    # A value such as cuda|host lists its choices. INDEX|UUID does not.
    words=$(tr '|' '\n' <<<"$value" | grep -x '[[:lower:]]*')
  elif [[ $word == -* ]]; then
    words=$(_ctxbroker_options "$help" | cut -d ' ' -f 1)
  else
    words=$(_ctxbroker_subcommands "$help")
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _ctxbroker ctxbroker ctxbrokerd ctxbroker-train ctxbroker-bench
