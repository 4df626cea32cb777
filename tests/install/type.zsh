# type.zsh FOLDER KEYS: types KEYS at a zsh that has FOLDER's completions, and prints the line.
zmodload zsh/zpty
zpty shell "TERM=dumb ${(q)$(readlink /proc/$$/exe)} -f -i"
zpty -w shell "fpath=(${(q)1} \$fpath); autoload -U compinit; compinit -u -D; PS1=rea''dy"
zpty -r shell output '*ready*'
zpty -w shell $'show() { print -r "<""<$BUFFER>"">" }; zle -N show; bindkey "^T" show; PS1=se""t:'
zpty -r shell output '*set:*'
zpty -w -n shell "$2"$'\C-T'
zpty -r shell output '*<<*>>*'
zpty -d shell
print -r -- "${${output##*<<}%%>>*}"
