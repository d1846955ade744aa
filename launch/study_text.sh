# Sourced by the studies: copies their text out of Debian's packages, whole or not at all.

# copy_text FOLDER FUNCTION: fills FOLDER by calling FUNCTION, unless it exists.
copy_text() {
  [ ! -d "$1" ] || return 0
  rm -rf "$1.partial"
  mkdir -p "$1.partial"
  "$2" "$1.partial" || {
    echo "Install the text first: apt-get install linux-doc-6.1 python3.11-doc fortunes" >&2
    exit 1
  }
  mv "$1.partial" "$1"
}

manuals() {
  local package
  for package in linux-doc-6.1 python3.11; do
    cp -r "/usr/share/doc/$package/html/_sources" "$1/$package" || return
  done
  rm -r "$1/linux-doc-6.1/translations"  # not English
}

fortunes() {
  local index
  for index in /usr/share/games/fortunes/*.dat; do
    cp "${index%.dat}" "$1/$(basename "$index" .dat).txt" || return
  done
}
