package warmkiln

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"sort"
	"strings"

	pb "warmkiln/clients/go/warmkilnv1"
)

var taggedName = regexp.MustCompile(`(?i)<(?:lora|lyco):([^<>:]*)`)

type sized interface {
	GetWidth() int32
	GetHeight() int32
	GetBatchSize() int32
}

// Affinity is the x-warmkiln-affinity header, by which a mesh keeps like requests together.
func Affinity(request *pb.GenerateRequest) string {
	return digest(request.GetModel(), request, loraNames(request))
}

// A Compile of one shape has that shape's, so that it warms the replica that will get it.
func compileAffinity(request *pb.CompileRequest) string {
	shapes, examples := request.GetShapes(), request.GetRequests()
	switch {
	case len(request.GetProfiles()) > 0 || len(shapes)+len(examples) != 1:
		return ""
	case len(shapes) == 1:
		return digest(request.Model, shapes[0], nil)
	case examples[0].GetModel() == "":
		return digest(request.Model, examples[0], loraNames(examples[0]))
	}
	return Affinity(examples[0])
}

func loraNames(request *pb.GenerateRequest) (names []string) {
	for _, lora := range request.GetLoras() {
		names = append(names, lora.GetName())
	}
	for _, match := range taggedName.FindAllStringSubmatch(request.GetPrompt(), -1) {
		names = append(names, strings.Trim(match[1], " "))
	}
	return names
}

func digest(model string, size sized, loras []string) string {
	batch := size.GetBatchSize()
	if batch == 0 {
		batch = 1
	}
	hash := sha256.New()
	fmt.Fprintf(hash, "%s\n%dx%dx%d\n", model, size.GetWidth(), size.GetHeight(), batch)
	sort.Strings(loras)
	for index, name := range loras {
		if index == 0 || name != loras[index-1] {
			fmt.Fprintln(hash, name)
		}
	}
	return fmt.Sprintf("%x", hash.Sum(nil)[:8])
}
