#!/bin/sh
# Writes a certificate for Dask and its key to one file, unless that exists. Only who can read the file is let in.
set -eu
umask 077

if [ ! -e "$1" ]; then
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=fedloom -days 3650 -keyout "$1.new" -out "$1.new"
    mv "$1.new" "$1"
fi
