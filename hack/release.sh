#!/usr/bin/env bash
# Unpacks the source of the last release into a folder, for the tests of upgrades.
#   release.sh FOLDER
source "$(dirname "$0")/common.sh"

RELEASED_COMMIT=d403d4b

folder=${1:?usage: release.sh FOLDER}
git -C "$REPO" cat-file -e "$RELEASED_COMMIT^{commit}" 2>/dev/null ||
  die "this checkout lacks the released commit $RELEASED_COMMIT; run 'git fetch --unshallow'"
mkdir -p "$folder"
# With the same file modes as a checkout, the images of both share the layers whose files have not changed.
git -C "$REPO" archive "$RELEASED_COMMIT" | tar -x --no-same-permissions -C "$folder"

# Where this tree has only added packages, the release's image takes them too, and so shares the largest layer.
requirements=trainer_image/requirements.txt
if ! grep -qvxFf "$REPO/$requirements" "$folder/$requirements"; then cp "$REPO/$requirements" "$folder/$requirements"; fi
