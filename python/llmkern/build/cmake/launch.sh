# Runs ccache for one object, with OBJECT.found in its key: the headers that the unit can find now.
# Without that, ccache gives the old object when a new header takes the place of another.
for word; do
  [ "${previous-}" = -o ] && found=$word.found
  previous=$word
done
if [ -f "${found-}" ]; then
  export CCACHE_EXTRAFILES="$found${CCACHE_EXTRAFILES:+:$CCACHE_EXTRAFILES}"
  # If one has gone since, the object would be stored under a key that does not describe it.
  while IFS='	' read -r place _; do
    [ -e "$place" ] || export CCACHE_DISABLE=1
  done <"$found"
fi
exec "$@"
