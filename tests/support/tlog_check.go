// Checks a bundle's signatures and proofs with Go's own transparency log packages: tlog_check BUNDLE FIRST_KEY
package main

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		fmt.Println("refused:", err)
		os.Exit(1)
	}
	return value
}

func hashes(texts []string) []tlog.Hash {
	all := make([]tlog.Hash, len(texts))
	for i, text := range texts {
		copy(all[i][:], must(hex.DecodeString(text)))
	}
	return all
}

func open(signed string, keys []note.Verifier) []string {
	return strings.Split(must(note.Open([]byte(signed), note.VerifierList(keys...))).Text, "\n")
}

func tree(signed string, keys []note.Verifier) (int64, tlog.Hash) {
	lines := open(signed, keys)
	return must(strconv.ParseInt(lines[1], 10, 64)), must(tlog.ParseHash(lines[2]))
}

type proven struct {
	Body, Checkpoint string
	Proof            []string
}

func main() {
	var bundle struct {
		Checkpoint       string
		Records, Extends []proven
	}
	must(0, json.Unmarshal(must(os.ReadFile(os.Args[1])), &bundle))
	keys := []note.Verifier{must(note.NewVerifier(os.Args[2]))}
	seqs := []int64{}
	for _, record := range bundle.Records {
		var body struct {
			Seq   int64
			Kind  string
			Facts struct{ Endorsement string }
		}
		must(0, json.Unmarshal([]byte(record.Body), &body))
		seqs = append(seqs, body.Seq)
		if body.Kind == "rotation" {
			keys = append(keys, must(note.NewVerifier(open(body.Facts.Endorsement, keys)[1])))
		}
	}
	size, root := tree(bundle.Checkpoint, keys)
	for i, record := range bundle.Records {
		must(0, tlog.CheckRecord(hashes(record.Proof), size, root, seqs[i], tlog.RecordHash([]byte(record.Body))))
	}
	for _, earlier := range bundle.Extends {
		oldSize, oldRoot := tree(earlier.Checkpoint, keys)
		must(0, tlog.CheckTree(hashes(earlier.Proof), size, root, oldSize, oldRoot))
	}
	fmt.Println(len(keys), "keys,", len(bundle.Records), "records,", len(bundle.Extends), "extensions")
}
