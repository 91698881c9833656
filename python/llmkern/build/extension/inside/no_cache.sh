# Stands in for ccache and sccache: it runs the compiler, and answers their own options with nothing.
case "${1--}" in
  -*) exit 0 ;;
esac
exec "$@"
